// The cheap C headers that torch's headers would have brought to a kernel.
#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include <cfloat>
#include <climits>
#include <cstdint>
