"""Adversarial attacks on any function from images to logits, and a certificate against them."""

from rdfml_ext.attacks.auto_margin import AutoMargin
from rdfml_ext.attacks.autoattack import AutoAttack
from rdfml_ext.attacks.base import Attack, AttackResult
from rdfml_ext.attacks.pgd import CW, PGD
from rdfml_ext.attacks.smoothing import Certificates, certify

__all__ = [
    "CW",
    "PGD",
    "Attack",
    "AttackResult",
    "AutoAttack",
    "AutoMargin",
    "Certificates",
    "certify",
]
