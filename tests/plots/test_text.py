"""Names show as they are written, and matplotlib is optional."""

import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from dmlstats import plots, stats
from dmlstats.compose import make_column_transformer
from dmlstats.linear_model import LinearRegression
from dmlstats.pipeline import make_pipeline
from dmlstats.preprocessing import StandardScaler

NAMES = ["$x_1$", "<b>", "_hidden", r"$\nonsense{$ 5% \$", 7]


@pytest.fixture
def frame(rng):
    return pd.DataFrame(rng.normal(size=(30, len(NAMES))), columns=NAMES)


PLOTS = {
    "histograms": lambda frame: plots.histograms(frame)[0],
    "correlation": plots.correlation,
    "density": lambda frame: plots.density(frame, NAMES[3], 7),
    "terms": lambda frame: plots.coefficients(LinearRegression().fit(frame, np.arange(30))),
    "targets": lambda frame: plots.coefficients(LinearRegression().fit(np.eye(30, 2), frame)),
}


@pytest.mark.parametrize("usetex", [False, True])
@pytest.mark.parametrize("plot", PLOTS)
def test_names_are_plain_text(frame, plot, usetex):
    with matplotlib.rc_context({"text.usetex": usetex, "text.parse_math": True}):
        figure = PLOTS[plot](frame).figure
        if not usetex:  # Numbers on the axes would need LaTeX.
            figure.draw_without_rendering()
    plain_texts = {
        t.get_text() for t in figure.findobj(Text) if not (t.get_usetex() or t.get_parse_math())
    }
    assert plain_texts >= set(map(str, NAMES[3:] if plot == "density" else NAMES))


def test_long_names_keep_both_ends_on_one_line():
    title = plots.histograms(pd.Series([1], name="start\n" + "x" * 99 + "_2019")).get_title()
    assert title == "start xxxxxxxxx…xxxxxxxxxxx_2019"


def test_html_shows_names_as_text(frame):
    frame.columns = [f"<img src={j}>" for j in range(len(NAMES))]
    model = LinearRegression().fit(frame, y=frame.columns[-1])
    columns = make_column_transformer((StandardScaler(), list(frame.columns[:2])))
    pipeline = make_pipeline(columns, LinearRegression()).fit(frame, y=frame.columns[-1])
    for displayed in model, model.summary(), pipeline, pipeline.summary(), stats.describe(frame):
        assert "<img src=" not in displayed._repr_html_()
    assert "&lt;img src=0&gt;" in model.summary()._repr_html_()


def test_without_matplotlib_a_call_says_how_to_install_it():
    script = """if True:
        import inspect, sys
        sys.modules["matplotlib"] = None
        from dmlstats import plots
        for name in plots.__all__:
            parameters = inspect.signature(plot := getattr(plots, name)).parameters.values()
            try:
                plot(*(None for each in parameters if each.default is each.empty))
            except ImportError as error:
                print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("pip install matplotlib") == len(plots.__all__)
