"""The CPU back end. Start with `backend.py`; `portable.py` serves CPUs without AVX2 or oneDNN."""
