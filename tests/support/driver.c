// Calls the C core as engines/backends/core/csrc/module.c does, with the arguments that emulated.py sends.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

int main(void) {
    static Core *cores[4096];
    int64_t call[2], opened = 0;
    while (fread(call, sizeof call, 1, stdin)) {
        struct { int64_t bytes; double number; } heads[32];
        void *t[32] = {0};   // tensors
        double n[32] = {0};  // numbers
        for (int i = 0; i < call[1]; i++) {
            if (!fread(&heads[i], sizeof *heads, 1, stdin)) return 1;
            n[i] = heads[i].number;
            t[i] = heads[i].bytes ? malloc(heads[i].bytes) : NULL;
            if (t[i] && !fread(t[i], heads[i].bytes, 1, stdin)) return 1;
        }
        Core *core = cores[(int)n[0]];
        switch (call[0]) {
        case 0: if (core_instruction_set(n[0])) strcpy(t[1], core_instruction_set(n[0])); break;
        case 1: cores[++opened] = core_open(t[0], n[1]); break;
        case 2: core_linear(core, (int)n[1], t[2], t[3], t[4], t[5], n[6], n[7], n[8]); break;
        case 3: core_rms_norm(core, t[1], t[2], t[3], n[4], n[5], n[6], n[7], n[8]); break;
        case 4: core_gate(core, t[1], t[2], n[3], n[4], n[5]); break;
        case 5: core_rotation(t[0], t[1], t[2], n[3], n[4], n[5]); break;
        case 6: core_rope(core, t[1], t[2], n[3], n[4], n[5], n[6], n[7]); break;
        case 7:
            core_attend(core, &(Attention){t[1], t[2], t[3], t[4], t[5], n[6], n[7], n[8], n[9], n[10], n[11], n[12], n[13]});
            break;
        case 8: core_quantize(core, (int)n[1], t[2], t[3], n[4], n[5]); break;
        case 9: core_soft_cap(core, t[1], n[2], n[3], n[4]); break;
        case 10:
            core_experts(core, &(Experts){t[1], t[2], t[3], t[4], t[5], (int)n[6], (int)n[7], n[8], n[9], n[10], n[11], n[12], n[13]});
            break;
        case 11: core_route(core, t[1], t[2], t[3], n[4], n[5], n[6], n[7]); break;
        case 12: core_mix(core, t[1], t[2], t[3], n[4], n[5], n[6]); break;
        case 13:
            for (int i = 3; i < call[1]; i += 2) core_low_rank(core, t[1], t[2], &(Term){t[i], t[i + 1]}, 1);
            break;
        }
        for (int i = 0; i < call[1]; i++) {
            if (t[i]) fwrite(t[i], heads[i].bytes, 1, stdout);
            free(t[i]);
        }
        fwrite(&opened, sizeof opened, 1, stdout);
        fflush(stdout);
    }
}
