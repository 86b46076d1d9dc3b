"""Small copies of pictures, for pages that hold all they show."""

import base64
import io
from pathlib import Path

from erniekit.data.pictures.picture import Unusable, decoded, read_file

_SIDE = 480


def thumbnail(path: Path | str) -> str:
    """As a data URI. Empty for a picture that has gone, which is not worth a page."""
    try:
        image, file = decoded(read_file(Path(path))), io.BytesIO()
    except Unusable:
        return ""
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
