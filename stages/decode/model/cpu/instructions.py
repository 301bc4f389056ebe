"""The instruction sets that the kernels are built for, and which of them a CPU has."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    name: str
    macros: tuple[str, ...]
    """These macros choose the code in csrc/vector.h and csrc/dot.h."""
    flags: tuple[str, ...] = ()
    """The flags avoid `-march=native`, as a cache in an image or a shared home folder may meet another CPU."""
    features: tuple[str, ...] = ()
    """The CPU features, as `torch.cpu.get_capabilities` names them."""

    def extended(self, name: str, macro: str, flag: str, feature: str) -> "InstructionSet":
        return InstructionSet(name, (*self.macros, macro), (*self.flags, flag), (*self.features, feature))


_AVX2 = InstructionSet("AVX2", ("WITH_AVX2",), ("-mavx2", "-mfma", "-mf16c"), ("avx2", "fma3", "f16c"))
_AVX512 = InstructionSet(
    "AVX-512", ("WITH_AVX512",), ("-mavx512f", "-mavx512bw", "-mfma", "-mf16c"), ("avx512_f", "avx512_bw")
)
_AVX512_VNNI = _AVX512.extended("AVX-512 VNNI", "WITH_VNNI", "-mavx512vnni", "avx512_vnni")
_NEON = InstructionSet("NEON", ("WITH_NEON",), features=("neon",))

# The fastest come first.
INSTRUCTION_SETS = (
    _AVX512_VNNI.extended("AVX-512 VNNI BF16", "WITH_BFLOAT16", "-mavx512bf16", "avx512_bf16"),
    _AVX512_VNNI,
    _AVX512,
    _AVX2.extended("AVX-VNNI", "WITH_VNNI", "-mavxvnni", "avx_vnni"),
    _AVX2,
    _NEON.extended("NEON dotprod", "WITH_DOTPROD", "-march=armv8.2-a+dotprod", "dot"),
    _NEON,
)


def usable_sets(capabilities: Mapping[str, object]) -> list[InstructionSet]:
    return [each for each in INSTRUCTION_SETS if all(map(capabilities.get, each.features))]
