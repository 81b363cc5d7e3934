# Your own rules for incoming triples, as Great Expectations writes them. `kgcover add` and the inbox
# refuse a file that fails one, unless its severity is `warning`.
# The columns are head, predicate, tail, date, step, file and source.
expectations:
#  - type: expect_column_values_to_be_in_set
#    kwargs: {column: predicate, value_set: [treats, causes]}
#    description: Only known predicates come in.
