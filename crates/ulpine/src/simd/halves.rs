//! Converting 16-bit floats in vectors.

use fearless_simd::prelude::*;
use half::{bf16, f16};

use super::load_first;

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

/// If `$is_native`, converts `$len` elements with the widest of x86's instructions, and the rest by `$one`.
macro_rules! convert_halves {
    ($simd:ident, $from:ident, $to:ident, $len:ident, $is_native:expr, |$source:ident, $target:ident| $sixteen:expr, $eight:expr, $one:expr) => {{
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if $is_native && $simd.level().as_avx2().is_some() {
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
            // The compiler makes a poor job of bfloat16 where a shuffle follows.
            true,
            |from, to| match _mm256_loadu_si256(from.cast()) {
                halves if H::IS_IEEE => _mm512_storeu_ps(to, _mm512_cvtph_ps(halves)),
                halves => _mm512_storeu_si512(to.cast(), _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))),
            },
            match _mm_loadu_si128(from.cast()) {
                halves if H::IS_IEEE => _mm256_storeu_ps(to, _mm256_cvtph_ps(halves)),
                halves => _mm256_storeu_si256(to.cast(), _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))),
            },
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
            H::IS_IEEE,
            |from, to| _mm256_storeu_si256(
                to.cast(),
                _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_loadu_ps(from))
            ),
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(from))),
            H::narrow
        )
    }
}

/// [`load_first`] of 16-bit floats, into the float32 lanes of `V`.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(crate) unsafe fn load_halves<S: Simd, V: SimdBase<S>, H: Half>(simd: S, from: *const H, count: usize) -> V {
    assert!(size_of::<V::Element>() == 4 && size_of::<V>() <= size_of::<S::u16s>());
    let mut wide = V::splat(simd, V::Element::default());
    // SAFETY: no more than `count` are read from memory, and `few` has more lanes than `V`.
    unsafe {
        if count >= V::LEN {
            widen_halves(simd, from, wide.as_mut_slice().as_mut_ptr().cast(), V::LEN);
        } else {
            let few = load_few(simd, from.cast(), count);
            widen_halves::<S, H>(simd, few.as_slice().as_ptr().cast(), wide.as_mut_slice().as_mut_ptr().cast(), V::LEN);
        }
    }
    wide
}

/// [`store_first`](super::store_first) of the float32 lanes of `V`, as 16-bit floats.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(crate) unsafe fn store_halves<S: Simd, V: SimdBase<S>, H: Half>(wide: V, to: *mut H, count: usize) {
    assert!(size_of::<V::Element>() == 4 && size_of::<V>() <= size_of::<S::u16s>());
    let (simd, from) = (wide.token(), wide.as_slice().as_ptr().cast());
    // SAFETY: no more than `count` are written to memory, and `few` has more lanes than `V`.
    unsafe {
        if count >= V::LEN {
            narrow_halves(simd, from, to, V::LEN);
        } else {
            let mut few = S::u16s::splat(simd, 0);
            narrow_halves::<S, H>(simd, from, few.as_mut_slice().as_mut_ptr().cast(), V::LEN);
            store_few(few, to.cast(), count);
        }
    }
}

/// [`load_first`] of fewer than half a vector. AVX2 masks only whole words, so an odd one out is loaded by itself.
#[inline(always)]
unsafe fn load_few<S: Simd>(simd: S, from: *const u16, count: usize) -> S::u16s {
    // SAFETY: the caller vouches for `count` values, and the intrinsics are used only on the level that has them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if size_of::<S::u16s>() == 32 && simd.level().as_avx2().is_some() {
            use std::arch::x86_64::*;
            let (words, numbers) = (_mm_set1_epi32((count / 2) as i32), _mm_setr_epi32(0, 1, 2, 3));
            let mut few = _mm_maskload_epi32(from.cast(), _mm_cmpgt_epi32(words, numbers));
            if count % 2 == 1 {
                let last = _mm_set1_epi32(from.add(count - 1).read().into());
                few = _mm_blendv_epi8(few, last, _mm_cmpeq_epi32(words, numbers));
            }
            return std::mem::transmute_copy(&_mm256_zextsi128_si256(few));
        }
        load_first(simd, from, count)
    }
}

/// [`store_first`](super::store_first) of fewer than half a vector. Moves of fixed sizes are quicker than one of any size.
#[inline(always)]
unsafe fn store_few<S: Simd, V: SimdBase<S, Element = u16>>(few: V, to: *mut u16, count: usize) {
    // SAFETY: the caller vouches for `count` values, and each move lies among them.
    unsafe {
        for size in [8, 4, 2, 1] {
            if 2 * size < V::LEN && count & size != 0 {
                let at = count & !(2 * size - 1);
                to.add(at).copy_from_nonoverlapping(few.as_slice().as_ptr().add(at), size);
            }
        }
    }
}
