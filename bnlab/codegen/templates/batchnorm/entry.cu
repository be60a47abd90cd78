{# The kernel that is launched: it calls a body from apply_*.cu or sum_*.cu for one size of pack. #}
{# Asking for few `blocks` a multiprocessor keeps ptxas from spilling to make room for more. #}
// {{ job.name if role == "first pass" else job.title }}{{ ", " ~ role if role }}: {{ access }}.
extern "C" __global__ void __launch_bounds__({{ threads }}, {{ blocks }}) {{ name }}({{ parameters | wrap_arguments }}) {
  {{ body }}<{{ V }}>({{ arguments | wrap_arguments(6, 80) }});
}
