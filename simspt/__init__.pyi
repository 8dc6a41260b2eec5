# The public names. Editors and mypy read this file, and so does __init__.py.

from .analysis.compare import compare as compare
from .analysis.convert import convert as convert
from .analysis.explain import explain as explain
from .analysis.info import info as info
from .analysis.machines import machines as machines
from .analysis.predict import predict as predict
from .analysis.record import record as record
from .analysis.scale import scale as scale
from .analysis.screen import screen as screen
from .analysis.sites import sites as sites
from .analysis.stability import stability as stability
from .analysis.sweep import sweep as sweep
from .engine.run.hook import Simulation as Simulation
from .engine.scenario import Scenario as Scenario
from .formats import load as load
from .graph.builder import GraphBuilder as GraphBuilder
from .graph.program import Program as Program
from .lab.calibrate import calibrate as calibrate
from .lab.demo import demo as demo
from .lab.report import report as report
from .lab.verify import verify as verify
from .machine.machine import Machine as Machine
from .markers import point as point
from .markers import region as region
from .support.errors import SimsptError as SimsptError

__version__: str
