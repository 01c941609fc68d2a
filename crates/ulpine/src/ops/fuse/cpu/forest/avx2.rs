//! Levels of a sum's tree over vectors of neighbouring nodes. Shuffles within 128 bits are the quick ones, so those do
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

/// In each 128 bits, the sums of neighbours in `a` and then of those in `b`.
#[inline(always)]
unsafe fn neighbours(a: __m256, b: __m256) -> __m256 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe { _mm256_add_ps(_mm256_shuffle_ps::<0x88>(a, b), opaque(_mm256_shuffle_ps::<0xdd>(a, b))) }
}

/// Three levels.
#[inline(always)]
pub(super) unsafe fn singles([a, b, c, d, e, f, g, h]: [__m256; 8]) -> __m256 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let left = neighbours(neighbours(a, b), neighbours(c, d));
        let right = neighbours(neighbours(e, f), neighbours(g, h));
        _mm256_add_ps(_mm256_blend_ps::<0xf0>(left, right), _mm256_permute2f128_ps::<0x21>(left, right))
    }
}

/// Two levels.
#[inline(always)]
pub(super) unsafe fn doubles([a, b, c, d]: [__m256d; 4]) -> __m256d {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        macro_rules! pairs {
            ($a:ident, $b:ident) => {{
                let others = opaque(_mm256_castpd_ps(_mm256_shuffle_pd::<0b0101>($a, $b)));
                _mm256_add_pd(_mm256_blend_pd::<0b1010>($a, $b), _mm256_castps_pd(others))
            }};
        }
        let (left, right) = (pairs!(a, b), pairs!(c, d));
        _mm256_add_pd(_mm256_blend_pd::<0b1100>(left, right), _mm256_permute2f128_pd::<0x21>(left, right))
    }
}
