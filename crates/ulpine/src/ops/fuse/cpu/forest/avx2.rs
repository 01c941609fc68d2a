//! Levels of a tree over vectors of neighbouring nodes. Shuffles within 128 bits are the quick ones, so those do
//! the lowest levels, and the nodes are put back in order afterwards.
//!
//! Each function needs a processor that has AVX2.

use std::arch::asm;
use std::arch::x86_64::*;

/// Hides where a vector came from. The compiler would turn two shuffles and a sum into `hadd`, which takes twice as long.
#[target_feature(enable = "avx")]
#[inline]
fn opaque(mut vector: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

/// Three levels over lanes of 4 bytes.
#[inline(always)]
pub(super) unsafe fn singles(
    [a, b, c, d, e, f, g, h]: [__m256; 8],
    combine: impl Fn(__m256, __m256) -> __m256,
) -> __m256 {
    // In each 128 bits, the parents of neighbours in `$a` and then of those in `$b`.
    macro_rules! parents {
        ($a:expr, $b:expr) => {{
            let (a, b) = ($a, $b);
            combine(_mm256_shuffle_ps::<0x88>(a, b), opaque(_mm256_shuffle_ps::<0xdd>(a, b)))
        }};
    }
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        across_halves(parents!(parents!(a, b), parents!(c, d)), parents!(parents!(e, f), parents!(g, h)), &combine)
    }
}

/// Two levels over lanes of 8 bytes.
#[inline(always)]
pub(super) unsafe fn doubles([a, b, c, d]: [__m256; 4], combine: impl Fn(__m256, __m256) -> __m256) -> __m256 {
    macro_rules! parents {
        ($a:ident, $b:ident) => {
            combine(_mm256_blend_ps::<0xcc>($a, $b), opaque(_mm256_shuffle_ps::<0x4e>($a, $b)))
        };
    }
    // SAFETY: the caller vouches for the instruction set.
    unsafe { across_halves(parents!(a, b), parents!(c, d), &combine) }
}

/// Combines the halves of `left`, and then those of `right`.
#[inline(always)]
unsafe fn across_halves(left: __m256, right: __m256, combine: &impl Fn(__m256, __m256) -> __m256) -> __m256 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe { combine(_mm256_blend_ps::<0xf0>(left, right), _mm256_permute2f128_ps::<0x21>(left, right)) }
}
