"""The web application: who may ask, and what each address answers."""

import re
import secrets
from contextlib import suppress
from typing import Any

from flask import Blueprint, Flask, Response, abort, current_app, jsonify, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from mmrnet.errors import TableError
from mmrnet.review.gallery import Gallery
from mmrnet.review.viewer import Change, RefusedError, Viewer
from mmrnet.tables.cohorts.corrections import REASONS

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MAX_NUMBERS = 500
MAX_BODY_BYTES = 16_384


def create_app(gallery: Gallery, viewer: Viewer, token: str) -> Flask:
    """Return the application. Every address of it begins with `/token/`."""
    app = Flask(__name__, static_url_path=f"/{token}/static")
    # Flask ignores the port, which an SSH tunnel may change.
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(_pages(gallery, viewer), url_prefix=f"/{token}")

    @app.before_request
    def guard() -> None:
        given = request.path.split("/")[1]
        if not secrets.compare_digest(given.encode(), token.encode()):
            abort(403, "Open the whole address that 'mmrnet review' printed when it last started.")
        if request.origin not in (None, f"http://{request.host}") or "Host" not in request.headers:
            abort(403, "Requests from other sites are refused.")

    @app.after_request
    def secure(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if request.endpoint == "static":  # They hold no data, and their address is this review's.
            response.headers["Cache-Control"] = "private, max-age=86400"
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(error.description, error.code, mimetype="text/plain")

    @app.errorhandler(TableError)
    @app.errorhandler(RefusedError)
    def explain(error: Exception) -> Response:
        text = str(error).replace(str(gallery.corrections.path), "The table of corrections")
        return Response(
            text, 422 if isinstance(error, RefusedError) else 409, mimetype="text/plain"
        )

    return app


def _pages(gallery: Gallery, viewer: Viewer) -> Blueprint:
    pages, roster = Blueprint("pages", __name__), gallery.roster

    def known(number: int) -> int:
        return number if 0 <= number < len(roster.entries) else abort(404)

    def numbers(name: str) -> list[int]:
        return [known(one) for one in request.args.getlist(name, int)[:_MAX_NUMBERS]]

    @pages.get("/")
    def page() -> Response:
        return current_app.send_static_file("index.html")

    @pages.get("/cohort")
    def cohort() -> dict[str, Any]:
        return {
            "isRun": bool(roster.run),
            "hasCloseUps": gallery.setup.has_close_ups,
            "positive": roster.classes and roster.classes.positive,
            "reader": viewer.reader,
            "notices": list(dict.fromkeys([*roster.notices, *gallery.setup.notices])),
            "reasons": REASONS,
            "filters": list(gallery.filters),
            "orders": list(gallery.orders),
            "subgroups": list(roster.subgroups.items()),
        }

    @pages.get("/list")
    def listing() -> dict[str, Any]:
        show, order, level = (
            request.args["show"],
            request.args["order"],
            request.args.getlist("level"),
        )
        if show not in gallery.filters or order not in gallery.orders or len(level) not in (0, 2):
            abort(400)
        return gallery.listing(show, order, request.args.get("search", ""), level)

    @pages.get("/cards")
    def cards() -> list[dict[str, Any]]:
        return gallery.cards(numbers("number"))

    @pages.get("/patients/<int:number>")
    def patient(number: int) -> dict[str, Any]:
        return viewer.open(known(number), request.args.get("series", ""), numbers("next")[:3])

    @pages.get("/peek/<int:number>")
    def peek(number: int) -> Response:
        return jsonify(viewer.peek(known(number)))

    @pages.get("/patients/<int:number>/heatmap")
    def heatmap(number: int) -> Response:
        return jsonify(viewer.heatmap(known(number), numbers("next"))) if roster.run else abort(404)

    @pages.post("/patients/<int:number>/corrections")
    def correct(number: int) -> dict[str, Any]:
        try:
            change = Change.model_validate(request.get_json())
        except ValidationError:
            abort(400)
        viewer.correct(known(number), change)
        return gallery.states([number])[0].to_dict()

    @pages.get("/planes/<key>/<int(max=2):axis>/<int:index>")
    def plane(key: str, axis: int, index: int) -> Response:
        layers = request.args.get("heatmap", "")
        with suppress(LookupError, OSError):
            if re.fullmatch(r"(\w+-heatmap\.npz)?", layers):
                packed = viewer.plane(key, axis, index, layers)
                return Response(packed, mimetype="application/octet-stream")
        abort(404)

    @pages.get("/pictures/<key>/<name>")
    def picture(key: str, name: str) -> Response:
        with suppress(LookupError, OSError):
            if re.fullmatch(r"[\w-]+\.jpg", name):
                return Response(viewer.picture(key, name).read_bytes(), mimetype="image/jpeg")
        abort(404)

    return pages
