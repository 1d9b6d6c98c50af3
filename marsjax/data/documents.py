"""Extracts the text of HTML and PDF documents."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def html_text(html: bytes) -> tuple[str, str]:
    """Returns a page's title, and its main text without menus and scripts."""
    import trafilatura  # slow to import, and most corpora have no HTML

    if (tree := trafilatura.load_html(html)) is None:
        tree = trafilatura.load_html(b"<html><body>" + html + b"</body></html>")  # a fragment
    if tree is None:
        return "", ""
    title = (tree.findtext(".//title") or "").strip()
    return title, trafilatura.extract(tree, favor_recall=True) or trafilatura.html2txt(tree)


def pdf_pages(pdf: Path | bytes) -> Iterator[str]:
    """Yields each page's text. Only one thread may call it, since PDFium is not thread-safe."""
    import pypdfium2

    with contextlib.closing(pypdfium2.PdfDocument(pdf)) as document:
        for page in document:
            with contextlib.closing(page), contextlib.closing(page.get_textpage()) as text:
                yield text.get_text_bounded()
