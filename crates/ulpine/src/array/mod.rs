//! Arrays and strided views on any device.

mod layout;
mod raw;
mod transfer;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

pub use layout::Layout;
pub(crate) use raw::RawArray;
pub(crate) use transfer::{copy_bytes, fill_bytes};

use crate::error::ensure;
use crate::{DType, Device, Element, Result, Untyped};

/// How a [`Strided`] holds its memory.
pub mod access {
    use std::marker::PhantomData;

    /// It owns the memory.
    pub enum Owned {}
    /// It borrows the memory to read.
    pub struct Shared<'a>(PhantomData<&'a ()>);
    /// It borrows the memory to write.
    pub struct Unique<'a>(PhantomData<&'a mut ()>);

    mod sealed {
        pub trait Sealed {}
        impl Sealed for super::Owned {}
        impl Sealed for super::Unique<'_> {}
    }

    /// [`Owned`] or [`Unique`].
    pub trait Writable: sealed::Sealed {}
    impl<A: sealed::Sealed> Writable for A {}
}
use access::{Owned, Shared, Unique, Writable};

/// An [`Array`], a [`View`] or a [`ViewMut`] of `T`, which is [`Untyped`] if it is known only at run time.
pub struct Strided<T, A> {
    raw: RawArray,
    marker: PhantomData<fn() -> (T, A)>,
}

/// An array that owns its memory.
pub type Array<T = Untyped> = Strided<T, Owned>;
/// A strided view for reading.
pub type View<'a, T = Untyped> = Strided<T, Shared<'a>>;
/// A strided view for writing.
pub type ViewMut<'a, T = Untyped> = Strided<T, Unique<'a>>;

impl<T, A> Strided<T, A> {
    /// The caller makes `T` and `A` true of `raw`.
    #[inline]
    pub(crate) fn wrap(raw: RawArray) -> Self {
        Strided { raw, marker: PhantomData }
    }

    #[inline]
    pub(crate) fn raw(&self) -> &RawArray {
        &self.raw
    }

    /// Its device, with the stream that operations on it use.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.raw.device
    }

    /// Its element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.raw.dtype
    }

    /// Its shape and strides.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.raw.layout
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.raw.shape()
    }

    /// The address, on its device, of the element whose indices are all 0.
    #[inline]
    pub fn address(&self) -> u64 {
        self.raw.address
    }

    /// A view of all of it.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        View::wrap(self.raw.clone())
    }

    /// A view with the axes in reverse order.
    pub fn t(&self) -> View<'_, T> {
        View::wrap(self.raw.rearranged(self.layout().transposed(), 0))
    }

    /// A view that repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<View<'_, T>> {
        Ok(View::wrap(self.raw.rearranged(self.layout().broadcast_to(shape)?, 0)))
    }

    /// The same elements with axis `order[i]` as axis `i`.
    pub fn permuted(self, order: &[usize]) -> Result<Self> {
        Ok(Self::wrap(self.raw.rearranged(self.layout().permuted(order)?, 0)))
    }

    /// Every `step`th element of `range` along `axis`, from its end if `step` is negative.
    pub fn sliced(self, axis: usize, range: Range<usize>, step: i64) -> Result<Self> {
        let (layout, offset) = self.layout().sliced(axis, range, step)?;
        Ok(Self::wrap(self.raw.rearranged(layout, offset)))
    }

    /// The same row-major elements in another shape.
    pub fn reshaped(self, shape: &[usize]) -> Result<Self> {
        let (old, new) = (self.layout(), Layout::row_major(shape)?);
        ensure!(old.len() == new.len(), Value, "`shape` is {shape:?}; expected {} elements in all", old.len());
        ensure!(old.is_row_major(), Value, "found strides {:?}; only a row-major array can be reshaped", old.strides());
        Ok(Self::wrap(self.raw.rearranged(new, 0)))
    }

    /// Any `layout` over this row-major array's elements, starting at element `offset`.
    pub fn restrided(self, layout: Layout, offset: usize) -> Result<Self> {
        let (len, span) = (self.layout().len(), layout.span());
        ensure!(self.layout().is_row_major(), Value, "only a row-major array can be given other strides");
        let inside = offset <= len && offset as i64 + span.start >= 0 && offset as i64 + span.end <= len as i64;
        ensure!(inside, Index, "{layout:?} at offset {offset} reaches outside the array's {len} elements");
        Ok(Self::wrap(self.raw.rearranged(layout, offset as i64)))
    }

    /// The same array, with later operations on it queued through `device`: another stream of the same GPU.
    pub fn on(mut self, device: &Device) -> Result<Self> {
        self.raw.begin_read(device, "self")?;
        self.raw.device = device.clone();
        Ok(self)
    }

    /// Forgets the Rust type.
    #[inline]
    pub fn untyped(self) -> Strided<Untyped, A> {
        Strided::wrap(self.raw)
    }

    /// Names the Rust type that the elements already have.
    pub fn typed<U: Element>(self) -> Result<Strided<U, A>> {
        ensure!(self.dtype() == U::DTYPE, Type, "the array holds {}; expected {}", self.dtype(), U::DTYPE);
        Ok(Strided::wrap(self.raw))
    }
}

impl<T, A: Writable> Strided<T, A> {
    /// A view of all of it, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::wrap(self.raw.clone())
    }
}

macro_rules! from_foreign_memory {
    ($($view:ident),*) => {$(
        impl<T: Element> $view<'_, T> {
            /// A view of someone else's memory on `device`, whose first element is at `address`.
            ///
            /// # Safety
            /// Every element is valid, for reading and for a `ViewMut` also for writing, by work queued on the
            /// device's stream. It stays so until all work that uses the view has ended, on any stream.
            pub unsafe fn from_raw(device: &Device, address: u64, layout: Layout) -> Result<Self> {
                foreign(device, address, T::DTYPE, layout).map(Self::wrap)
            }
        }

        impl $view<'_, Untyped> {
            /// `from_raw` with an element type chosen at run time.
            ///
            /// # Safety
            /// As for `from_raw`.
            #[inline(always)]
            pub unsafe fn from_raw_untyped(device: &Device, address: u64, dtype: DType, layout: Layout) -> Result<Self> {
                foreign(device, address, dtype, layout).map(Self::wrap)
            }
        }
    )*};
}
from_foreign_memory!(View, ViewMut);

#[inline(always)]
fn foreign(device: &Device, address: u64, dtype: DType, layout: Layout) -> Result<RawArray> {
    ensure!(
        layout.is_empty() || (address != 0 && address.trailing_zeros() >= dtype.size().trailing_zeros()),
        Value,
        "an array of {dtype} is at address {address:#x}; expected a nonzero multiple of {}",
        dtype.size()
    );
    Ok(RawArray { device: device.clone(), buffer: None, address, dtype, layout })
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        Self::wrap(self.raw.clone())
    }
}

impl<T, A> fmt::Debug for Strided<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} with strides {:?} on {}", self.dtype(), self.shape(), self.layout().strides(), self.device())
    }
}
