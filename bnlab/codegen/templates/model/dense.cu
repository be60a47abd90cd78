{% import "model/parts.j2" as parts with context %}
// Fully connected, {{ layers[0].k }} -> {{ layers | map(attribute="n") | join(" -> ") }}. A block takes {{ block }} rows through every layer in shared memory.
{{ parts.opening() }}
  __shared__ Real values[{{ 2 if layers | length > 1 else 1 }}][{{ block }} * {{ layers | map(attribute="k") | max }}];

  // Copy the block's rows to shared memory, since every column of the layer reads them.
  const long long first = blockIdx.x * {{ block }}LL;
  const int rows = smaller({{ rows }} - first, {{ block }});
  for (int i = threadIdx.x; i < rows * {{ layers[0].k }}; i += {{ threads }}) values[0][i] = widen(x[first * {{ layers[0].k }} + i]);
{% for each in layers %}

  // Layer {{ loop.index }}: {{ each.k }} -> {{ each.n }}. Each sum `v` is finished in a register, and {{ "goes to y" if loop.last else "stays on chip for the next layer" }}.
  layer<{{ each.k }}, {{ each.n }}>(values[{{ loop.index0 % 2 }}], rows, {{ each.weights }}, [&](int i, int column, V v) {
{% if loop.last or "row" in each.statements | join %}
    const long long row = first + i;
{% endif %}
{{ parts.lines(each.statements, 4) }}
{%- if loop.last %}
    y[row * {{ each.n }} + column] = narrow<{{ T }}>(v);
{% else %}
    values[{{ loop.index % 2 }}][i * {{ each.n }} + column] = v;
{% endif %}
  });
{% endfor %}
}
