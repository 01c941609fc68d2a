//! Converting 16-bit floats in vectors.

use fearless_simd::prelude::*;
use half::{bf16, f16};

/// A float of 16 bits.
pub(crate) trait Half: Copy {
    /// Whether x86 processors convert it with an instruction.
    const IS_IEEE: bool;

    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Half for f16 {
    const IS_IEEE: bool = true;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn narrow(value: f32) -> f16 {
        f16::from_f32(value)
    }
}

// These have no branch, so that they are vectorised.
impl Half for bf16 {
    const IS_IEEE: bool = false;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> bf16 {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        bf16::from_bits((std::hint::select_unpredictable(value.is_nan(), bits | 1 << 22, rounded) >> 16) as u16)
    }
}

/// Converts `$len` elements with the widest of x86's instructions for float16, and the rest by `$one`.
macro_rules! convert_halves {
    ($simd:ident, $from:ident, $to:ident, $len:ident, |$source:ident, $target:ident| $sixteen:expr, $eight:expr, $one:expr) => {{
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if H::IS_IEEE && $simd.level().as_avx2().is_some() {
            use std::arch::x86_64::*;
            while $simd.level().as_avx512().is_some() && done + 16 <= $len {
                let ($source, $target) = ($from.add(done), $to.add(done));
                $sixteen;
                done += 16;
            }
            while done + 8 <= $len {
                let ($source, $target) = ($from.add(done), $to.add(done));
                $eight;
                done += 8;
            }
        }
        for at in done..$len {
            $to.add(at).write($one($from.add(at).read()));
        }
    }};
}

/// # Safety
/// `len` elements are readable at `from` and writable at `to`.
#[inline(always)]
pub(crate) unsafe fn widen_halves<S: Simd, H: Half>(_simd: S, from: *const H, to: *mut f32, len: usize) {
    // SAFETY: the caller's promise, and the level that has AVX2 has F16C.
    unsafe {
        convert_halves!(
            _simd,
            from,
            to,
            len,
            |from, to| _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
            _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
            H::widen
        )
    }
}

/// # Safety
/// As for [`widen_halves`].
#[inline(always)]
pub(crate) unsafe fn narrow_halves<S: Simd, H: Half>(_simd: S, from: *const f32, to: *mut H, len: usize) {
    // SAFETY: the caller's promise, and the level that has AVX2 has F16C.
    unsafe {
        convert_halves!(
            _simd,
            from,
            to,
            len,
            |from, to| _mm256_storeu_si256(
                to.cast(),
                _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_loadu_ps(from))
            ),
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(from))),
            H::narrow
        )
    }
}
