"""From a whole model or workload to the operator calls that it makes, and to those that are at fault."""
