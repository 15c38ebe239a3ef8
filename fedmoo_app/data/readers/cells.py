"""How every table reader holds text and spells column names."""

import re
import unicodedata

import numpy as np

TEXT = np.dtypes.StringDType()


def normalise_name(text: str) -> str:
    """Header names match whatever their case, spaces, hyphens and underscores: "unit_price"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text).casefold()).strip("_")
