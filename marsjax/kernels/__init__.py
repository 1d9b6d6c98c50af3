"""The fused loss, attention, experts and matmuls: their back ends, references and checks."""
