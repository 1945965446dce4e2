"""Moving weights from the host store to the parameters, in plain torch."""
