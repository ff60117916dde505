// One build of the kernels. SAMEBITS_BUILD names it, and the compiler's flags choose its vectors.
#include "aligned_fast.hpp"
#include "aligned_general.hpp"
#include "pack.hpp"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace samebits {
namespace {

void chain(const Unit& unit, const Tile& tile) {
  if (is_ordinary(unit, tile)) chain_fast(unit, tile);
  else chain_general<false>(unit, tile);
}

}  // namespace

extern const Kernels SAMEBITS_BUILD = {
    NAME(SAMEBITS_BUILD),
    width,
    pack,
    decode,
    encode<Ints, Words, 23, 127>,
    encode<Longs, LongWords, 52, 1023>,
    survey_a,
    survey_b,
    chain,
    chain_general<true>,
    add,
};

}  // namespace samebits
