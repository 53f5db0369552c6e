"""Adversarial attacks on any function from images to logits."""

from rdfml_ext.attacks.autoattack import AutoAttack
from rdfml_ext.attacks.base import Attack, AttackResult
from rdfml_ext.attacks.pgd import CW, PGD

__all__ = ["CW", "PGD", "Attack", "AttackResult", "AutoAttack"]
