//! The types that sums are made in, and those that their terms are stored as.

use std::ops::{Add, Mul};

use fearless_simd::prelude::*;
use half::{bf16, f16};

use crate::simd::{Half, load_first, load_halves, store_first, store_halves};

pub(super) trait Real:
    SimdFloatElement + Stored<Self> + bytemuck::Pod + PartialEq + Add<Output = Self> + Mul<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    fn rounded(scalar: f64) -> Self;
    fn fma(self, factor: Self, addend: Self) -> Self;
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            fn rounded(scalar: f64) -> Self {
                scalar as Self
            }
            #[inline(always)]
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }
        }
    )*};
}
reals!(f32, f64);

/// An element that is summed in `T`.
pub(super) trait Stored<T: SimdFloatElement>: Copy + Send + Sync {
    fn widen(self) -> T;
    fn narrow(sum: T) -> Self;

    /// # Safety
    /// As for [`load_first`].
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> T::Native<S>;

    /// # Safety
    /// As for [`store_first`].
    unsafe fn store<S: Simd>(sums: T::Native<S>, to: *mut Self, count: usize);
}

macro_rules! stored {
    ($type:ty, $sum:ty, $widen:path, $narrow:path, $load:ident, $store:ident) => {
        impl Stored<$sum> for $type {
            #[inline(always)]
            fn widen(self) -> $sum {
                $widen(self)
            }
            #[inline(always)]
            fn narrow(sum: $sum) -> Self {
                $narrow(sum)
            }
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> <$sum as SimdFloatElement>::Native<S> {
                // SAFETY: the caller's promise.
                unsafe { $load(simd, from, count) }
            }
            #[inline(always)]
            unsafe fn store<S: Simd>(sums: <$sum as SimdFloatElement>::Native<S>, to: *mut Self, count: usize) {
                // SAFETY: the caller's promise.
                unsafe { $store(sums, to, count) }
            }
        }
    };
}
stored!(f32, f32, f32::from, f32::from, load_first, store_first);
stored!(f64, f64, f64::from, f64::from, load_first, store_first);
stored!(f16, f32, Half::widen, Half::narrow, load_halves, store_halves);
stored!(bf16, f32, Half::widen, Half::narrow, load_halves, store_halves);
