"""NVRTC has no C headers, and the emulator reads none unless asked. Both get the same few names instead."""

import re

# For NVRTC these are empty.
_C_HEADERS = "math stdint stddef stdio float limits assert string stdlib"
IMPLIED = (
    *(form.format(name) for name in _C_HEADERS.split() for form in ("{}.h", "c{}")),
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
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


def prelude(source: str, types: bool = True) -> str:
    lines = [f"#define {name} {value}" for name, value in _CONSTANTS.items()]
    lines += ["typedef unsigned int uint;"] * types
    for name, base in _INTEGERS.items() if types else ():
        lines += [f"typedef signed {base} {name};", f"typedef unsigned {base} u{name};"]

    def wanted(line: str) -> bool:
        """Only what the source uses and does not define itself."""
        name = line.split()[1] if line.startswith("#") else line.split()[-1][:-1]
        own = rf"#\s*define\s+{name}\b|typedef[^;]*\b{name}\s*;|\b{name}\s*=[^=]"
        return name in source and bool(re.search(rf"\b{name}\b", source)) and not re.search(own, source)

    return "\n".join(filter(wanted, lines))
