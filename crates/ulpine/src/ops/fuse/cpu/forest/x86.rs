//! Levels of a sum's tree over vectors of neighbouring nodes. Shuffles within 128 bits are the quick ones, so those do
//! the lowest levels, and the nodes are put back in order afterwards.
//!
//! Each function needs a processor that has its vectors.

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

#[inline(always)]
unsafe fn add_shuffled(even: __m256, odd: __m256) -> __m256 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe { _mm256_add_ps(even, opaque(odd)) }
}

/// The sum of each 128 bits of float32 in four vectors. Those from one place in the four lie together there.
macro_rules! quads {
    ($add:expr, $shuffle:ident, $a:ident, $b:ident, $c:ident, $d:ident) => {{
        let left = $add($shuffle::<0x88>($a, $b), $shuffle::<0xdd>($a, $b));
        let right = $add($shuffle::<0x88>($c, $d), $shuffle::<0xdd>($c, $d));
        $add($shuffle::<0x88>(left, right), $shuffle::<0xdd>(left, right))
    }};
}

/// Three levels.
#[inline(always)]
pub(super) unsafe fn singles_256([a, b, c, d, e, f, g, h]: [__m256; 8]) -> __m256 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let left = quads!(add_shuffled, _mm256_shuffle_ps, a, b, c, d);
        let right = quads!(add_shuffled, _mm256_shuffle_ps, e, f, g, h);
        _mm256_add_ps(_mm256_blend_ps::<0xf0>(left, right), _mm256_permute2f128_ps::<0x21>(left, right))
    }
}

/// Three levels.
#[inline(always)]
pub(super) unsafe fn singles_512([a, b, c, d, e, f, g, h]: [__m512; 8]) -> __m512 {
    // SAFETY: the caller vouches for the instruction set.
    unsafe {
        let left = quads!(_mm512_add_ps, _mm512_shuffle_ps, a, b, c, d);
        let right = quads!(_mm512_add_ps, _mm512_shuffle_ps, e, f, g, h);
        let even = _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27);
        let odd = _mm512_add_epi32(even, _mm512_set1_epi32(4));
        _mm512_add_ps(_mm512_permutex2var_ps(left, even, right), _mm512_permutex2var_ps(left, odd, right))
    }
}

/// Two levels.
#[inline(always)]
pub(super) unsafe fn doubles_256([a, b, c, d]: [__m256d; 4]) -> __m256d {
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
