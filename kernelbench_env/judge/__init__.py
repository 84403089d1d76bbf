"""Grading on one device: plan, collect, decide. `judge` puts it together, for a batch of siblings.

The problem and its inputs   reference, inputs, ranges, probes, bench, suite, audit
The plan                     plan
The runners                  runners, printed, spares, memory, seats, sibling, collect
Checking                     checker, compare, fused, diagnosis, own_work
Deciding                     own_speed, decide
Explaining                   explanation, advice, examination
"""
