"""The screens. Each has a module or a folder with its options, their costs and its kernels.

A screen proves lower bounds only. It returns candidates and a horizon: a distance within which
no row is missing. The search measures the candidates exactly and accepts an answer only if the
horizon covers it, so a screen's guesses can cost time, but never change a result.
docs/bounds.md derives each bound.
"""
