// AVX-512 without VNNI: Skylake Xeons.
#define WITHOUT_VNNI
#include "isa_avx512.c"
