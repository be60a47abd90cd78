"""Why a kernel is slow: counts from the emulator by source line, and occupancy from NVIDIA's compiler."""

from bnlab.kernel.profile.cards import Occupancy, occupancy
from bnlab.kernel.profile.report import Profile, ProgramProfile

__all__ = ["Occupancy", "Profile", "ProgramProfile", "occupancy"]
