{% import "batchnorm/packs.j2" as packs with context %}
// {{ job.name if role == "first pass" else job.title }}{{ ", " ~ role if role }}: {{ access }}.
{{ packs.kernel(blocks) }}
  {{ body }}<{{ V }}>({{ arguments | wrap_arguments(6, 80) }});
}
