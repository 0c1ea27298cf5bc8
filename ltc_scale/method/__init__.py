"""The mathematics, in plain torch. Equation numbers are those of Wang et al., "Learning to Combine" (ECCV 2020).

Shapes: D domains, the target last; K classes; N = D·K nodes, domain by domain; d features; b images a domain.
"""
