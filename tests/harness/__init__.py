"""Real processes, sockets and servers for the tests, the chaos checker and the benchmark."""
