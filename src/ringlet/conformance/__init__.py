"""The conformance suite: a backend must get each option right, or refuse it.

```
import ringlet.conformance

report = ringlet.conformance.check("my_backend", "cuda")
assert report.passed, report
```
"""

from .suite import Report, check

__all__ = ["Report", "check"]
