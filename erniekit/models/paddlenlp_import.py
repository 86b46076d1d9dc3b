"""Importing PaddleNLP, which takes seconds and talks a lot, only where it is needed."""

import contextlib
import io
import logging
import warnings


def import_paddlenlp() -> None:
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        from paddlenlp.utils.log import logger
    logger.logger.setLevel(logging.ERROR)
