"""Shell and YAML as text whose pieces remember their place."""
