"""The mechanics under the four scripts: speed, memory and file formats, and no algorithm."""

import os

if os.environ.get("PLAINRL_REHEARSAL") == "1":  # see rehearsal.py
    # Here, because Triton reads its switch when it is first imported, which transformers does.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
