// The activation functions, on runs of floats.
#pragma once

// In the order of ACTIVATIONS in kernels/recording.py.
typedef enum { IDENTITY, GELU_TANH, GELU_ERF, TANH, RELU } Activation;

// y = activation(x). The two must not overlap.
void activate(Activation activation, const float *x, long count, float *y);
