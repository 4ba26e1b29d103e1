"""The spec of the family that runs any diffusers pipeline."""

from tutti.families import FamilySpec, ModelSize
from tutti.settings import DEFAULT_IMAGE_MODEL

SPEC = FamilySpec(sizes=[ModelSize(DEFAULT_IMAGE_MODEL, 5.5, 0)])
