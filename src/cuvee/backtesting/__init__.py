"""Backtests: rolling windows by date, each scored by a model that was fitted before it."""

from cuvee.backtesting.result import BacktestResult
from cuvee.backtesting.run import backtest

__all__ = ["BacktestResult", "backtest"]
