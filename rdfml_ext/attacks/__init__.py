"""Adversarial attacks on any module that maps images in [0, 1] to logits."""

from rdfml_ext.attacks.autoattack import AutoAttack
from rdfml_ext.attacks.base import Attack, AttackResult
from rdfml_ext.attacks.pgd import CW, PGD

__all__ = ["CW", "PGD", "Attack", "AttackResult", "AutoAttack"]
