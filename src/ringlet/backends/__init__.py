"""The kernels that Ringlet can run, each behind the contract in `contract.py`."""
