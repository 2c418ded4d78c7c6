"""One request from start to end, whatever carries it. `driver.py` is the loop. No sockets."""
