"""Flash attention, on tensor cores or in exact float32."""
