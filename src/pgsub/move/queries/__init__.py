"""The command `check-queries`, which tries the application's own statements on both databases before the fence.

Only differences count. What the source refuses too is merely "not tried".

    recorded.py, logs.py, scripts.py   read statements into a workload (workload.py)
    acting.py                          lets a statement have its role's rights and settings, and no more
    trials.py                          plans or runs one statement on one side
    judging.py                         compares the two sides, with plans.py, causes.py and reach.py
    verdicts.py                        is the result, and turns it into findings
"""
