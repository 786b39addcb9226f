/* The one function of this Windows library that Rust calls. Wine 8.0 lacks the library, so polars
 * does not load, and each attempt leaves 160 MB mapped. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size)
{
    return RtlGenRandom(data, (ULONG)size);
}
