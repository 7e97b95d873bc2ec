"""The books in arrays, for simulators that step many environments in one call.

`books`, `parallel_books` and `sequential_books` have the rules, as pure functions that run on NumPy
and on `jax.numpy`. The steppers apply them to the rows of an adapter, and `to_jax` to one row.

The rules are those of `stepping.parallel` and `stepping.sequential`. They are written twice because
each way is several times slower at the other's job.
"""
