"""The books in arrays, for simulators that step many environments in one call.

Here each environment is one row of every array. The rules are those of `stepping.parallel` and
`stepping.sequential`. They are written twice because each way is several times slower at the
other's job.
"""
