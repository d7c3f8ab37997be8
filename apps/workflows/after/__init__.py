"""What `after` names: its inputs, the real tables behind them, and the checks on saving it."""
