"""Minimax fits in relative error, lowest power first.

Each function is divided by x before it is fitted, which keeps slow decays and small steps accurate.
"""

# (2**x - 1) / x on [-0.5, 0.5], within 5e-7 and 5e-4
EXP2 = (0.693147144, 0.240223513, 0.0555050021, 0.00966624542, 0.00133335382)
ROUGH_EXP2 = (0.693178304, 0.242028858, 0.0555039593)

# log(1 + x) / x on [0, 1], within 1.3e-6
LOG1P = (0.999998732, -0.499869656, 0.331094483, -0.235038575, 0.14922382, -0.0664017514, 0.0141410076)
