"""What a long-running command tells its operators: health, metrics, traces and logs."""
