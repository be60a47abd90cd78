"""NVRTC has no C headers, and the emulator reads none. Both get the same few names instead."""

import re

from bnlab.runtime.emulator.source import includes

_IMPLIED = re.compile(
    r"c?(math|stdint|stddef|stdio|float|limits|assert|string|stdlib)\.h|c(math|stdint|stddef|stdio|float|limits"
    r"|assert|string|stdlib)|(cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters|vector_types)\.h"
    r"|math_constants\.h"
)
_CONSTANTS = {
    "INFINITY": "__int_as_float(0x7f800000)",
    "CUDART_INF_F": "__int_as_float(0x7f800000)",
    "CUDART_NAN_F": "__int_as_float(0x7fffffff)",
    "NAN": "__int_as_float(0x7fffffff)",
    "FLT_MAX": "3.402823466e+38f",
    "FLT_MIN": "1.175494351e-38f",
    "FLT_EPSILON": "1.192092896e-7f",
    "DBL_MAX": "1.7976931348623157e+308",
    "DBL_EPSILON": "2.220446049250313e-16",
    "INT_MAX": "2147483647",
    "INT_MIN": "(-2147483647 - 1)",
    "UINT_MAX": "4294967295u",
    "M_PI": "3.141592653589793",
}
_INTEGERS = {
    "int8_t": "char",
    "int16_t": "short",
    "int32_t": "int",
    "int64_t": "long long",
    "intptr_t": "long",
}


def split(source: str) -> tuple[str, str]:
    """A prelude, and `source` without the includes that the prelude stands for."""
    for match in reversed(includes(source)):
        if _IMPLIED.fullmatch(match[1]):
            source = source[: match.start()] + source[match.end() :]
    lines = [f"#define {name} {value}" for name, value in _CONSTANTS.items()]
    lines += ["typedef unsigned int uint;"]
    for name, base in _INTEGERS.items():
        lines += [f"typedef signed {base} {name};", f"typedef unsigned {base} u{name};"]

    def wanted(line: str) -> bool:
        """Only what the source uses and does not define itself."""
        name = line.split()[1] if line.startswith("#") else line.split()[-1][:-1]
        own = rf"#\s*define\s+{name}\b|typedef[^;]*\b{name}\s*;|\b{name}\s*=[^=]"
        return bool(re.search(rf"\b{name}\b", source)) and not re.search(own, source)

    return "\n".join(filter(wanted, lines)), source
