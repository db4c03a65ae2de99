// The product of two packed operands.
#pragma once

#include "packing.h"

// A row of the product is added to `base`, unless that is NULL, and the sum is written to `result`.
// The base is a bias, or the result itself.
typedef struct {
  const float *base;
  float *result;
} ResultRow;

typedef struct {
  Layout layout;
  const float *left, *right;
  const ResultRow *results;  // one for each row
  long rows, columns;
  long group_tiles;  // set by `plan_product`
} Product;

// Cuts the product into parts for about `threads` threads, and returns their number. A part is one
// panel for a group of tiles.
long plan_product(Product *product, long threads);

// A Task that multiplies some parts of a Product.
void multiply_parts(const void *product, long start, long stop);

// One call of a microkernel: some blocks of one tile, times the same blocks of one panel.
typedef struct {
  const float *left, *right;
  long rows, blocks, last_words;
  const ResultRow *results;
  long column;  // of the panel's first line, in the result's rows
  bool continues;  // Whether earlier blocks were written to the result, which is then the base.
  // Memory to prefetch beside the arithmetic: `ahead_step` bytes for every UNROLLED_WORDS.
  const char *ahead;
  long ahead_step;
} TileProduct;

typedef void Microkernel(const TileProduct *product);

// In amx.c. A thread may call that microkernel between the other two functions.
void configure_amx(void);
Microkernel *amx_microkernel(Precision precision);
void release_amx(void);
