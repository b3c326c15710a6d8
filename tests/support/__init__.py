"""What several test files share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = sorted(path.parent for path in ROOT.glob("tests/fixtures/format-*/**/source.onnx"))
