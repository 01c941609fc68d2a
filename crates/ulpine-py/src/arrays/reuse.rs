//! Large NumPy results in Ulpine's host memory, which is reused, by way of NumPy's own hook for allocators (NEP 49).
//! The arrays still own their data.

use std::ffi::c_void;
use std::ptr;

use pyo3::ffi;
use pyo3::prelude::*;
use ulpine::{Array, DType, Device};

use super::numpy::NumPy;

/// Bytes before each array's data, which point to its owner. They keep the data aligned to a cache line.
const HEADER: usize = 64;

/// NumPy's `PyDataMem_Handler`.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    context: usize,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut u8,
    calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut c_void, *mut u8, usize),
}

static HANDLER: Handler = {
    let mut name = [0; 127];
    name.split_at_mut(6).0.copy_from_slice(b"ulpine");
    Handler { name, version: 1, context: 0, malloc, calloc, realloc, free }
};

/// # Safety
/// `data` came from [`malloc`], and has not been freed.
unsafe fn owner(data: *mut u8) -> *mut Array {
    // SAFETY: `malloc` wrote this pointer, a header's length before the data and in the same allocation.
    unsafe { data.sub(HEADER).cast::<*mut Array>().read() }
}

unsafe extern "C" fn malloc(_: *mut c_void, bytes: usize) -> *mut u8 {
    // SAFETY: it is never read as this array, and has room for the header.
    unsafe {
        let Ok(array) = Device::cpu().uninit(DType::U8, &[bytes.saturating_add(HEADER)]) else {
            return ptr::null_mut();
        };
        let start = array.address() as *mut u8;
        start.cast::<*mut Array>().write(Box::into_raw(Box::new(array)));
        start.add(HEADER)
    }
}

unsafe extern "C" fn calloc(context: *mut c_void, count: usize, size: usize) -> *mut u8 {
    // SAFETY: `malloc` needs nothing of its context, and what it returns has room for the product, which did not overflow.
    unsafe {
        let data = malloc(context, count.saturating_mul(size));
        if !data.is_null() {
            data.write_bytes(0, count * size);
        }
        data
    }
}

unsafe extern "C" fn realloc(context: *mut c_void, old: *mut u8, bytes: usize) -> *mut u8 {
    // SAFETY: NumPy passes null, or live data that this handler gave it. The copy is no longer than either block.
    unsafe {
        let data = malloc(context, bytes);
        if !data.is_null() && !old.is_null() {
            data.copy_from_nonoverlapping(old, bytes.min((*owner(old)).shape()[0] - HEADER));
            free(context, old, 0);
        }
        data
    }
}

unsafe extern "C" fn free(_: *mut c_void, data: *mut u8, _: usize) {
    if !data.is_null() {
        // SAFETY: NumPy passes what this handler gave it, once.
        drop(unsafe { Box::from_raw(owner(data)) });
    }
}

/// Calls `make`, with any arrays that NumPy 2 allocates meanwhile on this thread in Ulpine's memory.
pub(super) fn with_reused_memory<R>(py: Python<'_>, make: impl FnOnce() -> R) -> PyResult<R> {
    let Some(NumPy { set_handler, .. }) = NumPy::find(py)? else { return Ok(make()) };
    // SAFETY: the function takes a capsule of this name, and gives a new reference to the one that it replaces, or sets
    // an error. The handler is static, and nothing writes to it.
    unsafe {
        let set = |handler: &Bound<'_, PyAny>| Bound::from_owned_ptr_or_err(py, set_handler(handler.as_ptr()));
        let ours = ffi::PyCapsule_New((&raw const HANDLER).cast_mut().cast(), c"mem_handler".as_ptr(), None);
        let theirs = set(&Bound::from_owned_ptr_or_err(py, ours)?)?;
        let made = make();
        set(&theirs).map(|_| made)
    }
}
