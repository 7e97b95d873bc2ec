"""The options that change what any backend reports, each as an adapter around an adapter."""
